"""What an algorithm runs on: devices, libraries, the compiler, packed weights and torch."""
