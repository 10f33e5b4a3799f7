description: The stack of each process that dies of a signal that would dump core, such as SIGSEGV or SIGABRT
events:
  - name: crashes
    match: signal:signal_deliver
    where: >-
      sa_handler == 0 && (sig == SIGSEGV || sig == SIGABRT || sig == SIGBUS || sig == SIGILL || sig == SIGFPE ||
      sig == SIGTRAP || sig == SIGSYS || sig == SIGQUIT || sig == SIGXCPU || sig == SIGXFSZ)
    by: [comm, pod, sig]
    stacks: true
    snapshot: true
