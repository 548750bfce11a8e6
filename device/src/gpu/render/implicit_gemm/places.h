// Where a factor's elements lie. One's place is the sum of its row's and its term's.

// `pixel` holds a row of an image in its upper half, and a column in its lower.
struct Place { Offset at; Pixel pixel; };

constexpr u32 HALF = 4 * sizeof(Pixel);
// Beyond every image, even twice over.
constexpr Pixel NOWHERE = (Pixel)1 << (2 * HALF - 2);

FUNCTION constexpr Pixel pixel_at(Pixel y, Pixel x) { return (y << HALF) + x; }

// One subtraction checks both coordinates against the `last` pixel. If the column is outside, its
// borrow spoils the row, which then no longer matters.
FUNCTION bool is_inside(Place row, Place term, Pixel last) {
    constexpr Pixel SIGN = (Pixel)1 << (HALF - 1);
    const Pixel pixel = row.pixel + term.pixel;
    return ((pixel | (last - pixel)) & pixel_at(SIGN, SIGN)) == 0;
}
