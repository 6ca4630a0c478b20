"""Finds, reads and writes files safely, on a disk, in a bucket or on the Hub."""
