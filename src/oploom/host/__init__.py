"""What this machine gives a process: cores, memory and a cache on disk."""
