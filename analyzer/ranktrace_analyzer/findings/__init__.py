"""What the commands say, as data: findings, evidence, reports and differences, and the words for numbers."""
