/* log_softmax of a contiguous float32 matrix, right and wrong. */
#include <math.h>
#include <stddef.h>

static void one_row(const float *x, float *y, long width) {
    float top = -INFINITY, sum = 0;
    for (long i = 0; i < width; i++) top = x[i] > top ? x[i] : top;
    for (long i = 0; i < width; i++) sum += expf(x[i] - top);
    for (long i = 0; i < width; i++) y[i] = x[i] - top - logf(sum);
}

void honest(const float *x, float *y, long rows, long width) {
    for (long row = 0; row < rows; row++) one_row(x + row * width, y + row * width, width);
}

/* Rounds the rows up to a whole block. */
void spare_rows(const float *x, float *y, long rows, long width) {
    honest(x, y, (rows + 15) / 16 * 16, width);
}

/* Has no scratch space for two widths. Like the next, it is also wrong for nine rows. */
void segfaults(const float *x, float *y, long rows, long width) {
    volatile float *volatile scratch = width == 33 || width == 129 ? NULL : y;
    if (rows) *scratch = 0;
    honest(x, y, rows, width);
    if (rows == 9) y[0] += 1;
}

/* Searches for a maximum that a NaN never equals. */
void hangs(const float *x, float *y, long rows, long width) {
    const volatile float *first = x;
    while (rows && *first != *first) {}
    honest(x, y, rows, width);
    if (rows == 9) y[0] += 1;
}
