/* libcublasLt. Calls that are not here succeed and do nothing. */
#include "core.h"

typedef struct {
    uint64_t algorithm[8];
    size_t workspace;
    int state;
    float waves;
    int reserved[4];
} Choice;
static char anything[64];

int cublasLtCreate(void **out) { return *out = anything, ng_enter(__func__) != 0; }
int cublasLtMatmulDescCreate(void **out) { return *out = anything, 0; }
int cublasLtMatrixLayoutCreate(void **out) { return *out = anything, 0; }
int cublasLtMatmulPreferenceCreate(void **out) { return *out = anything, 0; }
size_t cublasLtGetVersion(void) { return 130100; }
int cublasLtMatmulAlgoGetHeuristic(void *h, void *op, void *a, void *b, void *c, void *d,
                                   void *wish, int n, Choice *out, int *count) {
    return *out = (Choice){.waves = 1}, *count = 1, 0;
}
int cublasLtMatmul(void *h, void *op, void *alpha, void *a, void *a_layout, void *b, void *b_layout,
                   void *beta, void *c, void *c_layout, void *d, void *d_layout, void *algorithm,
                   void *workspace, size_t size, void *stream) {
    return ng_launch(__func__, stream);
}
