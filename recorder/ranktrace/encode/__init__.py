"""What runs on the writer thread. It turns snapshots into rows, and reads nothing that the job may still change."""
