"""What `ranktrace show` prints."""
