/* Preloaded into llama-server: its compute thread sleeps while the file $BLOCK_FILE exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    int (*compute)(void *, void *) = dlsym(RTLD_NEXT, __func__);
    while (access(getenv("BLOCK_FILE"), F_OK) == 0) usleep(100000);
    return compute(scheduler, graph);
}
