/* Evaluates step 12 through the C API, and offers its checkpoint: evaluate_case SOCKET PATH */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <steprelay/evaluation.h>

static bool evaluate(const struct steprelay *relay, const char *path, struct steprelay_error *error)
{
    static const float scores[] = {0.9F, 0.4F, 0.7F, 0.3F};
    static const int64_t labels[] = {1, 1, 0, 0};
    const struct steprelay_metric loss = {"loss", 0.5};
    const struct steprelay_output output = {.outputs = {STEPRELAY_FLOAT32, 4, 1, scores},
                                            .labels = {STEPRELAY_INT64, 4, 1, labels}};
    struct steprelay_eval report = STEPRELAY_EVAL_INIT;
    report.metrics = &loss;
    report.metric_count = 1;
    report.outputs = &output;
    report.output_count = 1;
    bool accepted, kept;
    int64_t newest_step;
    if (!steprelay_report_eval(relay, 12, &report, &accepted, &newest_step, error))
        return false;
    printf("accepted %d at step %" PRId64 "\n", accepted, newest_step);

    struct steprelay_metric *results = steprelay_finish_eval(relay, 12, NULL, error);
    if (!results)
        return false;
    for (const struct steprelay_metric *result = results; result->name; result++)
        printf("%s %.4g\n", result->name, result->value);
    free(results);
    return steprelay_offer_checkpoint(relay, 12, path, NULL, &kept, error) &&
           printf("kept %d\n", kept) > 0;
}

int main(int argc, char **argv)
{
    struct steprelay_options options = STEPRELAY_OPTIONS_INIT;
    struct steprelay_error error;
    if (argc != 3)
        return EXIT_FAILURE;
    options.socket = argv[1];
    options.role = STEPRELAY_EVALUATOR;
    struct steprelay *relay = steprelay_connect("ctr", &options, &error);
    bool done = relay && evaluate(relay, argv[2], &error);
    if (!done)
        (void)fprintf(stderr, "%s\n", error.message);
    steprelay_abandon(relay);
    return done ? EXIT_SUCCESS : EXIT_FAILURE;
}
