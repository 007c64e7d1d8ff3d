"""What runs inside each Python process of a job."""
