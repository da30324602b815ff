from slipstream_bench.cli import main

main()
