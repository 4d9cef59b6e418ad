"""One update is weighted, summed, clipped and skipped as worked out on paper."""
