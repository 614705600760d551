"""Holds each edit of libcortado_c's image_edit to torchvision and Pillow, with fixed parameters.

Usage: torchvision_edits.py build/libcortado_c.so [cpu | cuda]
Exits with 77 if torchvision is not installed.
"""

import math
import sys

try:
    import torch
    from torchvision.transforms import InterpolationMode, functional
except ImportError:
    sys.exit(77)

from torch_primitives import DEVICE, run

ONE = 1 << 16
WARP, BRIGHTNESS, CONTRAST, SATURATION, SHARPNESS = 1, 2, 3, 4, 5
POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE, ERASE = 6, 7, 8, 9, 10
HEIGHT, WIDTH = 61, 80


def edited(image, *edit, masks=False):
    x = image[None].to(DEVICE)
    y = torch.empty_like(x)
    words = [*map(round, edit)] + [0] * (8 - len(edit))
    edits = torch.tensor([words], dtype=torch.int32, device=DEVICE)
    run("image_edit", x=x, y=y, edits=edits, rgb=1, masks=int(masks))
    return y[0].cpu()


def expect(case, got, wanted, most, share=0.0):
    """At most `share` of the values may be further off than `most`."""
    errors = (got.int() - wanted.int()).abs()
    print(f"{case}: off by {errors.max().item()} at most, {errors.float().mean():.3f} on average")
    assert (errors > most).float().mean() <= share, case


def check_colours(image):
    def pillow(change, *arguments):
        return functional.pil_to_tensor(change(functional.to_pil_image(image), *arguments))

    for kind, change in [
        (BRIGHTNESS, functional.adjust_brightness),
        (CONTRAST, functional.adjust_contrast),
        (SATURATION, functional.adjust_saturation),
        (SHARPNESS, functional.adjust_sharpness),
    ]:
        for factor in (0.01, 0.73, 1.5, 1.99):
            got = edited(image, kind, factor * ONE)
            expect(f"{change.__name__} {factor}", got, pillow(change, factor), 1)
    expect("posterize", edited(image, POSTERIZE, 3), pillow(functional.posterize, 3), 0)
    expect("solarize", edited(image, SOLARIZE, 129), pillow(functional.solarize, 128.5), 0)
    expect("autocontrast", edited(image, AUTOCONTRAST), pillow(functional.autocontrast), 1)
    expect("equalize", edited(image, EQUALIZE), pillow(functional.equalize), 0)


def check_shapes(image):
    for degrees, shift, scale, shear in [(30, [0, 0], 1, 0), (-135, [5, -3], 1.3, 12)]:
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        tan = math.tan(math.radians(shear))
        a, b, c, d = (v / scale for v in (cos - tan * sin, sin + tan * cos, -sin, cos))
        x, y = (WIDTH - 1) / 2, (HEIGHT - 1) / 2
        u, v = x + shift[0], y + shift[1]
        warp = [ONE * value for value in (a, b, x - a * u - b * v, c, d, y - c * u - d * v)]
        settings = (degrees, shift, scale, [shear, 0])
        wanted = functional.affine(image, *settings, InterpolationMode.BILINEAR)
        expect(f"affine {degrees}", edited(image, WARP, *warp), wanted, 1)
        # A place within rounding of a pixel's edge may fall on either side.
        wanted = functional.affine(image, *settings, InterpolationMode.NEAREST)
        expect(f"mask {degrees}", edited(image, WARP, *warp, masks=True), wanted, 0, share=0.002)
    padded = functional.pad(image, 4, padding_mode="reflect")[:, 1 : 1 + HEIGHT, 8:]
    expect("reflect", edited(image, WARP, ONE, 0, 4 * ONE, 0, ONE, -3 * ONE, 1), padded, 0)
    flipped = edited(image, WARP, ONE, 0, 0, 0, -ONE, (HEIGHT - 1) * ONE)
    expect("vflip", flipped, functional.vflip(image), 0)
    erased = functional.erase(image, 3, 4, 10, 20, torch.tensor(0))
    expect("erase", edited(image, ERASE, 3, 4, 13, 24), erased, 0)


torch.set_num_threads(1)
torch.manual_seed(0)
for channels in (3, 1):
    noise = (30 + 190 * torch.rand(channels, HEIGHT, WIDTH) ** 2).to(torch.uint8)
    check_colours(noise)
    check_shapes(noise)
print("all agree with torchvision")
