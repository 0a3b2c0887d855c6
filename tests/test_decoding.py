"""open_image: file formats, transparency, orientation and bit depths."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

import cfmvit
import vit

EXIF_ORIENTATION = 0x0112
RAMP = np.tile(np.arange(256).clip(3, 252) - 3, (40, 1)) / 249  # each row rises from 0 to 1, with a plateau at each end


def save_and_decode(pixels, path, **options):
    Image.fromarray(pixels).save(path, **options)
    return np.asarray(vit.open_image(path))


@pytest.mark.parametrize(
    "extension", ["bmp", "gif", "ico", "jfif", "jp2", "mpo", "pcx", "ppm", "sgi", "tga", "tiff", "webp", "JPEG"]
)
def test_format_is_listed_and_decoded(extension, tmp_path):
    Image.new("RGB", (32, 32), (204, 51, 0)).save(tmp_path / f"a.{extension}")
    [path], _ = vit.list_images(tmp_path)
    assert vit.open_image(path).getpixel((9, 9)) == pytest.approx((204, 51, 0), abs=3)


def test_format_that_needs_an_external_program_is_rejected(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg", "EPS")  # Pillow would run Ghostscript on it
    with pytest.raises(vit.InputError, match="a.jpg.*cannot identify"):
        vit.open_image(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_200_megapixel_image_is_accepted(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P5 16320 12240 255 ")  # the limit is checked on the header alone
    with vit.open_image_file(tmp_path / "a.ppm") as image:
        assert image.size == (16320, 12240)


def test_image_above_pixel_limit_is_rejected(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P5 16000 16000 255 ")
    with pytest.raises(vit.InputError, match="a.ppm.*250000000"):
        vit.open_image(tmp_path / "a.ppm")


def test_transparent_pixels_get_background_color(tmp_path):
    rgba = np.array([[[255, 255, 255, 255], [0, 0, 0, 255], [255, 255, 255, 0], [0, 0, 0, 0]]], np.uint8)
    expected = [[255] * 3, [0] * 3, [124, 116, 104], [124, 116, 104]]
    assert save_and_decode(rgba, tmp_path / "a.png")[0].tolist() == expected


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = 3  # rotated by 180 degrees
    decoded = save_and_decode(np.array([[1, 2]], np.uint8), tmp_path / "a.png", exif=exif)
    assert decoded[0].tolist() == [[2] * 3, [1] * 3]


@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation, size", [(1, (30, 20)), (3, (30, 20)), (6, (20, 30)), (7, (20, 30))])
def test_exif_size_matches_decoded_size(extension, orientation, size, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"a.{extension}"
    exif[EXIF_ORIENTATION] = orientation
    Image.new("RGB", (30, 20)).save(path, exif=exif)
    assert cfmvit.read_oriented_size(path) == vit.open_image(path).size == size


@pytest.mark.parametrize(
    "pixels, name",
    [
        (np.uint16(4095 * RAMP), "a.tif"),
        (np.uint16(1023 * RAMP), "a.png"),
        ((65535 * RAMP).astype(">u2"), "a.tif"),
        (np.int32(65535 * RAMP), "a.pgm"),
        (np.int32(3000 * RAMP - 1000), "a.tif"),
        (np.float32(1000 * RAMP), "a.tif"),
        (np.float32(1e-6 * RAMP), "a.tif"),
    ],
)
def test_high_bit_depth_is_rescaled_from_any_range_with_a_warning(pixels, name, tmp_path, capsys):
    assert abs(save_and_decode(pixels, tmp_path / name)[..., 0] - 255 * RAMP).max() < 2
    assert "8 bits" in capsys.readouterr().err


@pytest.mark.parametrize("outlier", [1.001, -5, 1e9, np.nan, np.inf])
def test_rescaling_ignores_one_outlier(outlier, tmp_path):
    pixels = np.float32(RAMP)
    pixels[0, 0] = outlier
    assert abs(save_and_decode(pixels, tmp_path / "a.tif")[1:, :, 0] - 255 * RAMP[1:]).max() < 2


@pytest.mark.parametrize("no_data_value", [-9999, -3.4e38, 65535])
def test_rescaling_ignores_a_constant_border(no_data_value, tmp_path):
    pixels = np.float32(4095 * RAMP)
    pixels[:4] = no_data_value
    assert abs(save_and_decode(pixels, tmp_path / "a.tif")[4:, :, 0] - 255 * RAMP[4:]).max() < 2


def test_ct_slice_decodes_identically_in_hounsfield_units(real_data):
    png, tiff = (vit.open_image(real_data / "scientific" / name) for name in ("ct.png", "ct_hounsfield.tif"))
    assert png.tobytes() == tiff.tobytes() and png.getextrema()[0] == (0, 255)


def test_real_multispectral_tiff_is_rejected(real_data):
    with pytest.raises(vit.InputError, match="4 band.*16 bits"):
        vit.open_image(real_data / "scientific/four_bands_uint16.tif")


@pytest.mark.parametrize("bands, bits", [(2, 16), (4, 8), (5, 16), (13, 16), (1, 64)])
def test_unsupported_tiff_error_reports_bands_and_bits(bands, bits, tmp_path):
    tags = {256: 2, 257: 2, 258: bits, 262: 1, 273: 8, 277: bands, 278: 2, 279: 4} | ({338: 0} if bands > 1 else {})
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    (tmp_path / "a.tif").write_bytes(struct.pack("<4sIH", b"II*", 8, len(tags)) + entries + bytes(200))
    with pytest.raises(vit.InputError, match=f" {bands} band.* {bits} bits"):
        vit.open_image(tmp_path / "a.tif")


def write_16_bit_png(path, rgb):
    """Write a one-pixel PNG with 16 bits per channel, which Pillow cannot save."""
    header, row = struct.pack(">IIBB3x", 1, 1, 16, 2), zlib.compress(struct.pack(">x3H", *rgb))
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + row, b"IEND"):
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)


def test_16_bit_color_keeps_its_top_8_bits(tmp_path):
    write_16_bit_png(tmp_path / "a.png", (65535, 51 * 257, 0))
    assert vit.open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 51, 0)


def test_16_bit_color_that_would_decode_to_near_black_is_rejected(tmp_path):
    write_16_bit_png(tmp_path / "a.png", (4095, 800, 0))
    with pytest.raises(vit.InputError, match="a.png.*16-bit"):
        vit.open_image(tmp_path / "a.png")


def decode_with_opencv(path):
    """Return the RGB values in [0, 255] that open_image should give, computed from OpenCV's decoding."""
    import cv2

    if path.endswith("multipage.tiff"):  # OpenCV converts its palette to gray
        return np.full((10, 10, 3), [0, 128, 0])
    pixels = cv2.imread(path, cv2.IMREAD_COLOR if path.endswith(".jpg") else cv2.IMREAD_UNCHANGED)
    pixels = np.atleast_3d(pixels) / np.iinfo(pixels.dtype).max
    if Image.open(path).mode[0] == "I":
        gray = pixels[..., :1]
        black, white = np.percentile(gray[(gray > gray.min()) & (gray < gray.max())], [0.1, 99.9])
        return 255 * ((gray - black) / (white - black)).clip(0, 1)
    alpha = pixels[..., 3:] if pixels.shape[2] == 4 else 1
    if path.endswith("tbbn0g04.png"):  # OpenCV ignores that white is its transparent value
        alpha = pixels < 1
    return 255 * pixels[..., 2::-1] * alpha + (1 - alpha) * np.array(vit.BACKGROUND_COLOR)  # from BGR


@pytest.mark.extra
def test_unusual_files_decode_as_in_opencv(real_data):
    paths, skipped = vit.list_images(real_data / "awkward")
    assert len(paths) == 8 + 14 + 27 and skipped == "1 .txt"
    for path in paths:
        actual, expected = np.asarray(vit.open_image(path)), decode_with_opencv(path)
        assert actual.shape[:2] == expected.shape[:2] == cfmvit.read_oriented_size(path)[::-1], path
        assert abs(actual - expected).max() < (2.1 if "cmyk" in path else 1), path
