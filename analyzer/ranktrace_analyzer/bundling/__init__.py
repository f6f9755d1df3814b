"""From a trace to one zip that is safe to share."""
