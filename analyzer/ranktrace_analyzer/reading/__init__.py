"""From a folder or a zip to runs. Everything read here may come from a stranger."""
