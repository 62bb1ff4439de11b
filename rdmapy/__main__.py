from rdmapy.cli import main

main(prog_name="rdmapy")
