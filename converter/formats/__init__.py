"""Other formats, a folder for each: its reader, its writer, its runtime as a runner, and the tables that they share."""
