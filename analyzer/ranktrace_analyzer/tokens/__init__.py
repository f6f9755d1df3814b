"""The one model of a row of tokens: padding, segments, turns and trained spans."""
