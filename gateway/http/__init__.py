"""What all routes need of HTTP: reading and parsing bodies within limits, and writing answers."""
