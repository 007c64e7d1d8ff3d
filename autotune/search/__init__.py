"""Finds faster settings for a script, and proves them before it recommends them."""
