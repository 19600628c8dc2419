"""The HTML report. Python reads and packs run folders into one file, and the scripts in static/ draw the page."""
