"""The DataLoader's workers, their queue and their lifetime, and pinned memory."""
