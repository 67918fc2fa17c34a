/* Runs the model that classifier.py builds, with no Python and no kernelfarm. Its weights are in classifier.o. */
#include <math.h>
#include <stdio.h>

#include "classifier.h"

enum { CLASSES = kf_classifier_scores_elements };

static struct {
    float image[kf_classifier_image_elements], scores[CLASSES];
} sample;

/* On a board, the linker script would put this in on-chip memory. */
static _Alignas(64) char fast[kf_classifier_fast_bytes];

int main(void) {
    FILE *file = fopen("sample.bin", "rb");
    if (!file || fread(&sample, sizeof sample, 1, file) != 1) return 1;
    fclose(file);

    /* The instance allocates the pool that is given as NULL. kf_classifier_create(0) would allocate both. */
    kf_classifier *classifier = kf_classifier_create_in(0, fast, NULL);
    float scores[CLASSES];
    if (!classifier || kf_classifier_run(classifier, sample.image, scores)) return 1;
    kf_classifier_destroy(classifier);

    int right = 0;
    for (int i = 0; i < CLASSES; i++) right += fabsf(scores[i] - sample.scores[i]) < 1e-3f;
    printf("%d of %d scores are right\n", right, CLASSES);
    return right != CLASSES;
}
