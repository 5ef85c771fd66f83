"""The command `paddle-qat`: from a downloaded folder to a file that is judged by its task."""
