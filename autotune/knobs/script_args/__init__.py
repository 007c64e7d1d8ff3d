"""Values for the script's own flags."""
