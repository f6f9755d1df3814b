"""Reads the job's values without running its code or waiting for a device."""
