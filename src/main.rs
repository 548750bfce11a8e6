fn main() -> std::process::ExitCode {
    croton::main()
}
