"""How much work goes through a queue, by each way in and with each option."""
