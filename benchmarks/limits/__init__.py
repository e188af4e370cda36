"""What the largest loads cost Redis and the gateway, in memory and in stalls."""
