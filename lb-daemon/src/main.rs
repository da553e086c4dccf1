fn main() -> std::process::ExitCode {
    lb_daemon::main()
}
