"""Files that survive a kill, output files, locks between processes, and downloads from the Hub."""
