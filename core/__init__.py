"""What oracle and client compute alike: queries, losses, probe directions, file formats and export."""
