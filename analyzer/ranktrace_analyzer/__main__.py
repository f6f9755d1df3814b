from ranktrace_analyzer.cli import main

main()
