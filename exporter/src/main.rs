fn main() -> std::process::ExitCode {
    pilotlight::command::main()
}
