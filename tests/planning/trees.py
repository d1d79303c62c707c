"""Random prompts that begin alike."""

from hypothesis import strategies as st


@st.composite
def prompt_trees(draw, most_rows=6, longest_piece=9):
    """Each row is a start of an earlier one, and a piece of its own. Either may be empty, so rows repeat and nest."""
    rows = [[]]
    for _ in range(draw(st.integers(2, most_rows))):
        earlier = draw(st.sampled_from(rows[::-1]))
        start = earlier[: len(earlier) - draw(st.integers(0, len(earlier)))]
        first, size = draw(st.integers(0, 20)), draw(st.integers(0 if start else 1, longest_piece))
        rows.append(start + [10 + (first + place**2) % 23 for place in range(size)])
    return rows[1:]
