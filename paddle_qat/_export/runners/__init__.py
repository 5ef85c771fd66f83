"""Running written files in the runtimes that they are for."""
