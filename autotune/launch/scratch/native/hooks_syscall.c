/* `openat2` has no function in libc, so its users, such as ONNX, go through `syscall`. They are told
 * that the kernel is too old for it, and then use the calls that the layer redirects. */

#include "overlay.h"

#if defined(__x86_64__) || defined(__aarch64__)

enum { OPENAT2 = 437, LAST_ERRNO = 4095 };

/* Not libc's own `syscall`: allocators call this one, and looking that up may allocate. */
static inline long ask_kernel(long number, long a, long b, long c, long d, long e, long f) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b,
                  x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e,
                  x5 __asm__("x5") = f;
    __asm__ volatile("svc 0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
#endif
}

HOOK(long, syscall, long number, long a, long b, long c, long d, long e, long f) {
    if (number == OPENAT2 && layout()) return finish(-ENOSYS);
    long result = ask_kernel(number, a, b, c, d, e, f);
    return result < -LAST_ERRNO ? result : finish(result);
}

#endif
