/* What every program starts from. No kernel or libc header is needed to build. */
#pragma once

typedef unsigned char __u8, u8;
typedef unsigned short __u16, u16, __be16;
typedef unsigned int __u32, u32, __be32, __wsum;
typedef unsigned long long __u64, u64;
typedef signed char __s8, s8;
typedef short __s16, s16;
typedef int __s32, s32;
typedef long long __s64, s64;
typedef _Bool bool;
#define true 1
#define false 0

/* Values of the kernel's stable BPF interface. */
enum {
	BPF_MAP_TYPE_HASH = 1,
	BPF_MAP_TYPE_ARRAY = 2,
	BPF_MAP_TYPE_PERCPU_HASH = 5,
	BPF_MAP_TYPE_PERCPU_ARRAY = 6,
	BPF_MAP_TYPE_LRU_HASH = 9,
	BPF_MAP_TYPE_ARRAY_OF_MAPS = 12,
	BPF_MAP_TYPE_RINGBUF = 27,
	BPF_MAP_TYPE_TASK_STORAGE = 29,
};
enum { BPF_ANY, BPF_NOEXIST, BPF_EXIST };
enum { BPF_F_NO_PREALLOC = 1, BPF_F_MMAPABLE = 1 << 10 };
enum { BPF_RB_NO_WAKEUP = 1, BPF_RB_FORCE_WAKEUP = 2 };
enum { BPF_RB_AVAIL_DATA, BPF_RB_RING_SIZE };

/*
 * Marks a kernel structure of which only the fields in use are declared; libbpf finds their
 * offsets in the running kernel's BTF. A program that needs more fields of a structure declared
 * elsewhere adds a flavour of its own, such as `struct task_struct___probe`.
 */
#define KERNEL_TYPE __attribute__((preserve_access_index))

#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>

#include "arch.h"

/* A pointer as a plain number, which may be added to, and which a global function may take. */
static __always_inline u64 address_of(const void *pointer)
{
	u64 address = 0;

	bpf_probe_read_kernel(&address, sizeof(address), &pointer);
	return address;
}

/* The helpers that read kernel memory are open to GPL-compatible programs only. */
char LICENSE[] SEC("license") = "Dual MIT/GPL";
