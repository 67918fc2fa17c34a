/* Calls a tuned matmul from C, with no Python and no kernelfarm.
 *
 *     kernelfarm tune matmul m=96 n=128 k=64 --threads 2
 *     kernelfarm build matmul m=96 n=128 k=64 --threads 2 -o matmul.o
 *     cc -O2 -I. examples/shipping/main.c matmul.o -pthread -lm -o multiply && ./multiply
 */
#include <stdio.h>

#include "matmul.h"

enum { M = 96, N = 128, K = 64 };
_Static_assert(kf_matmul_A_elements == M * K && kf_matmul_B_elements == K * N, "built for other sizes");

static _Alignas(64) float a[M][K], b[K][N], c[M][N];

int main(void) {
    /* Small whole numbers add up exactly in any order, so the check below can ask for equality. */
    for (int i = 0; i < M * K; i++) a[i / K][i % K] = i % 7 - 3;
    for (int i = 0; i < K * N; i++) b[i / N][i % N] = i % 5 - 2;

    kf_matmul *matmul = kf_matmul_create(0); /* as many threads as it was tuned for */
    if (!matmul) return 1;
    kf_matmul_run(matmul, *a, *b, *c);
    kf_matmul_destroy(matmul);

    int wrong = 0;
    for (int i = 0; i < M; i++) {
        for (int j = 0; j < N; j++) {
            float sum = 0;
            for (int k = 0; k < K; k++) sum += a[i][k] * b[k][j];
            wrong += c[i][j] != sum;
        }
    }
    printf("%d of %d elements are right\n", M * N - wrong, M * N);
    return wrong != 0;
}
