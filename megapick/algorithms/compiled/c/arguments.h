// What every kernel is told. Python reads the names from here, so all fields are longs.
//
// A problem is a forward convolution with three spatial axes: depth, height and width. A product is
// one with a 1x1x1 filter, and its rows along the width. Strides and starts count elements.

typedef struct {
    long images, groups, channels, filters;  // the last two for each group
    long in_size[3], out_size[3], kernel[3], stride[3], padding[3], dilation[3];
    long spacing[3];  // of the input's pixels, with zeros between them. Only `depthwise` takes any but 1.
    long in_image, in_channel, in_stride[3];
    long out_start, out_image, out_channel, out_stride[3];  // the residual's too
    // The strides are negative where the filter is read flipped.
    long weight_start, weight_group, weight_filter, weight_channel, weight_stride[3];
    long packed_start;
    long activation, dtype;
    long is_scaled;  // only in half precision: the bias is a row of float32 scales, and then one of shifts

    // How the work is divided. None of it changes the order of a sum, except in a weight's gradient.
    long threads, scratch_bytes;  // for each thread
    long shared_bytes;            // of scratch for all threads, after their own
    long steals_from;             // how many neighbours' shares each goes on to at once, in small bites
    long blocks;                  // of pixels, tiles or filters, near-equal in size
    long patch_height, patch_width, groups_at_once;
    long splits;  // among how many tasks the filters of a block or a patch are shared, or a long sum
    long stage;   // which part of its work this phase does, if the kernel has several

    long has_next;  // a strided transposed convolution is one of these for each phase
} Arguments;

// What a kernel that is no convolution is told besides. It follows the arguments.
#define DETAILS(arguments) ((const void *)((arguments) + 1))

enum { NO_ACTIVATION, RELU, RELU6, HARDSWISH, SILU, GELU, GELU_TANH };
enum { FLOAT32, BFLOAT16, FLOAT16 };
enum { Z, Y, X };

// The bias and the residual may be null. A kernel writes all of the output.
typedef struct {
    const float *input, *weight, *bias, *residual;
    float *output;
    void *shared;
} Operands;
