"""One command on each of several nodes: the first leads, and the others run their part of its jobs.

A node runs only the command line that it was given. What it gets from the lead is a config, which
it checks, and how many steps to take. What it sends back is the files that its ranks wrote.
"""
