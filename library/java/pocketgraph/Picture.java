package pocketgraph;

import java.nio.ByteBuffer;

/** Upright pixels of 8 bits, red first. They lie between a direct buffer's position and limit, and are not copied. */
public final class Picture {
    final ByteBuffer pixels;
    final int width;
    final int height;
    final int pixelBytes;
    final int rowBytes;

    private Picture(ByteBuffer pixels, int width, int height, int pixelBytes, int rowBytes) {
        if (width < 1 || height < 1 || rowBytes < (long) width * pixelBytes) {
            throw new IllegalArgumentException(
                    "no picture is " + width + " by " + height + " with " + rowBytes + " bytes from row to row");
        }
        this.pixels = Tensor.view(pixels, (height - 1L) * rowBytes + (long) width * pixelBytes);
        this.width = width;
        this.height = height;
        this.pixelBytes = pixelBytes;
        this.rowBytes = rowBytes;
    }

    /** Three bytes a pixel, and {@code rowBytes} from one row to the next. */
    public static Picture rgb(ByteBuffer pixels, int width, int height, int rowBytes) {
        return new Picture(pixels, width, height, 3, rowBytes);
    }

    /** Four bytes a pixel, as an Android bitmap of ARGB_8888 copies them to a buffer. The fourth is passed over. */
    public static Picture rgba(ByteBuffer pixels, int width, int height, int rowBytes) {
        return new Picture(pixels, width, height, 4, rowBytes);
    }
}
