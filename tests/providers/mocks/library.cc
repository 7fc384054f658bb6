// Another library with the names of OpenBLAS and oneDNN. Its products compute nothing.
#pragma GCC visibility push(default)
extern "C" {

void cblas_sgemm() {}
void cblas_sgemv() {}
int dnnl_sgemm() { return 0; }
int dnnl_primitive_execute() { return 0; }
const char* openblas_get_config() { return "OpenBLAS 0.3.0 mock"; }
int openblas_get_parallel() { return 1; }  // POSIX threads

#ifdef IS_COPY
void blas_memory_alloc() {}
void dnnl_version() {}
#endif
}
#pragma GCC visibility pop
