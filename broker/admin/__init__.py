"""What an operator asks of Redis, through the commands, the exporter or Flower."""
