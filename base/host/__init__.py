"""What a process asks of its machine: CPUs, memory, GPUs, open files and child processes."""
