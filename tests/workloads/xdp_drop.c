// An XDP program that drops every packet, for `ip link set DEVICE xdp object FILE section xdp`.
// build xdp_drop: clang -target bpf -O2 -Wall -Werror -c -o $OUT $SRC
enum { XDP_DROP = 1 };

__attribute__((section("xdp"))) int drop(void *packet)
{
	return XDP_DROP;
}
