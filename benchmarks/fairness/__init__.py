"""What one caller keeps of a device, and how long it waits, beside others."""
