"""What runs on the job's own threads and in its loader workers. It takes snapshots, and queues them for the writer."""
