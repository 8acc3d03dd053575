/* libFuzzer target. The input's first bytes choose how the rest is cut up and which fields are taken. */
#include "wire.h"

#define PLAN_SIZE 9
#define LIMIT 300

static void check(bool holds) {
    if (!holds) abort();
}

static void take_fields(Fields fields, const uint8_t *plan) {
    const uint8_t *end = fields.at + fields.left;
    for (size_t i = 1; i < PLAN_SIZE; i++) {
        bool was_bad = fields.bad;
        Bytes bytes;
        switch (plan[i] % 6) {
        case 0: take_u8(&fields); break;
        case 1: take_u32(&fields); break;
        case 2: take_u64(&fields); break;
        case 3:
            bytes = take_bytes(&fields);
            check(fields.bad ? !bytes.size : bytes.data + bytes.size == fields.at);
            break;
        case 4: check(strlen(take_text(&fields, plan[i] / 6)) <= plan[i] / 6); break;
        default:
            bytes = take_texts(&fields);
            for (const char *text; (text = next_text(&bytes));)
                check((const uint8_t *)text + strlen(text) < end);
        }
        check(fields.at + fields.left == end && fields.bad >= was_bad);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *plan, size_t size) {
    int ends[2];
    if (size < PLAN_SIZE || size > 4096 || pipe2(ends, O_NONBLOCK)) return 0;
    const uint8_t *stream = plan + PLAN_SIZE, *end = plan + size, *frame_start = stream;
    Incoming frame = {0};
    Progress progress = INCOMING_PARTIAL;
    while (stream < end && progress != INCOMING_BROKEN) {
        size_t piece = LEAST((size_t)plan[0] + 1, (size_t)(end - stream));
        check(write_all(ends[1], stream, piece));
        stream += piece;
        while ((progress = incoming_read(&frame, ends[0], LIMIT)) == INCOMING_WHOLE) {
            Fields fields = incoming_fields(&frame);
            check(fields.left <= LIMIT && !memcmp(frame.header, frame_start, HEADER_SIZE));
            check(!memcmp(fields.at, frame_start + HEADER_SIZE, fields.left));
            frame_start += HEADER_SIZE + fields.left;
            take_fields(fields, plan);
            incoming_reset(&frame);
        }
    }
    incoming_reset(&frame);
    close(ends[0]);
    close(ends[1]);
    return 0;
}
