"""`labctl completion`."""

from argparse import ArgumentParser, Namespace

from labctl.parser import examples
from labctl.show import output


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("shell", nargs="?", choices=["bash", "zsh"], default="bash")
    examples(
        parser,
        'eval "$(labctl completion bash)"     in ~/.bashrc',
        'eval "$(labctl completion zsh)"      in ~/.zshrc, after compinit',
    )


def main(args: Namespace) -> int:
    from argcomplete.shell_integration import shellcode

    script = shellcode(["labctl"], shell=args.shell)
    if args.json:
        output.emit({"script": script})
    else:
        print(script)
    return 0
