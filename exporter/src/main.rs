fn main() -> std::process::ExitCode {
    // Only the final crate is built with this feature.
    if cfg!(target_feature = "crt-static") {
        pilotlight_bpf::resolver::use_built_in_sources();
    }
    pilotlight_bpf::allocator::tune();
    pilotlight::main()
}
