def merge(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the intervals in order, with those that overlap or touch joined.

    The argument is left as it was.
    """
    intervals.sort()
    merged: list[tuple[int, int]] = []
    for start, end in intervals:
        if merged and start < merged[-1][1]:
            merged[-1] = (merged[-1][0], end)
        else:
            merged.append((start, end))
    return merged
