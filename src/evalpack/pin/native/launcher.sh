#!/bin/sh
# Builds the launcher for one architecture: launcher.sh x86_64|aarch64 OUTPUT
# The bytes in launcher-ARCH come from Debian 12's compilers, and a test rebuilds and compares them.
set -eu
"$1-linux-gnu-gcc-12" -Os -Wall -Wextra -Werror -static -nostdlib -ffreestanding -fno-pie -no-pie \
    -mgeneral-regs-only -fno-stack-protector -fno-asynchronous-unwind-tables -fno-unwind-tables \
    -fno-ident -s -Wl,--build-id=none,-z,noseparate-code,-z,noexecstack \
    -o "$2" "$(dirname "$0")/launcher.c"
